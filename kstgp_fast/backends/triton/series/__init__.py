"""The series method, which users select as method="table", expands curves in polynomials."""
