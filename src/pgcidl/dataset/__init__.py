"""Private. From the paths and tables that a user gives to checked slides and their splits."""
