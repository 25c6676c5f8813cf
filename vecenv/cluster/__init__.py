"""Workers on a Ray cluster. Ray places supervisors, and ZeroMQ carries the steps."""
