"""What every part agrees on: types, checks, the formulas in torch, and private torch calls."""
