"""Looking inside attention: traces, head scores, attribution and the explorer."""
