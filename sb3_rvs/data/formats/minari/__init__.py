"""Reader and downloader for Minari datasets."""
