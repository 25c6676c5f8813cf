"""What a run tells of itself: events, statistics and its record."""
