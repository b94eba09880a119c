"""Private. The tables, figures and page of a comparison."""
