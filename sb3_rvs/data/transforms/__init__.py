"""Functions from datasets to datasets: mixing and relabeling."""
