"""What an open store is asked: nearest rows, duplicates and a summary. None of it writes."""
