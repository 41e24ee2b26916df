from modalign.pages.rendering import number, quantity


def test_numbers():
    assert [number(value) for value in (1234.56, -2, -0.01, None)] == ["1,234.6", "−2.0", "0.0", "–"]
    assert number(0.5, 2, signed=True) == "+0.50"


def test_costs_keep_their_leading_digits_at_any_size():
    values = (0, 0.00123, 1.234, 12.34, 1234.4, None)
    assert [quantity(value) for value in values] == ["0", "0.0012", "1.23", "12.3", "1,234", "–"]
