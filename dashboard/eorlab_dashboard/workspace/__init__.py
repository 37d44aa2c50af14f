"""One user's lightcones, results and running jobs. This package does not depend on the UI."""
