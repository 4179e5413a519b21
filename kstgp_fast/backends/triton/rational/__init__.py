"""The Cauchy kernel's table method is a series of rational functions, valid for every x."""
