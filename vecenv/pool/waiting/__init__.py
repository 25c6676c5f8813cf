"""How the trainer waits, and what an interrupt may do meanwhile."""
