"""The table of metrics, their intervals, and summaries over domains."""
