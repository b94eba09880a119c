"""Reading label tables (CSV, Excel, split files, class folders) into one row for each slide."""
