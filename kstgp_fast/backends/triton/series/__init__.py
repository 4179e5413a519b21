"""The series method, which users select as method="coefficients", expands curves in polynomials."""
