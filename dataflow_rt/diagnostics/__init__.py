"""What `inspect`, `profile` and `bench` find out about a compiled model, as text, pictures and traces."""
