"""What every other package may use: errors, files, the clock and the records that all jobs share. Needs no torch."""
