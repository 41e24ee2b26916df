"""The fair comparison of strategies, and its report."""
