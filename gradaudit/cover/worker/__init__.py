"""What runs beside torch: the suite with its calls recorded, and their replay."""
