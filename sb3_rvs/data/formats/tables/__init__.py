"""Reader for CSV files, Parquet files and DataFrames."""
