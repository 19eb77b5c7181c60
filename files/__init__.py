"""Write and remove files safely."""
