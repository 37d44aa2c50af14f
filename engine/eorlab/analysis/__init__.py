"""User-facing statistics of a lightcone, corrected for its recorded observation."""
