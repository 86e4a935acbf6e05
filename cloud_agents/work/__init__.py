"""What agents are asked to compute: rows, requests, and the kinds of job. It needs no torch."""
