"""Neural posterior estimation: networks trained on mocks that map a summary to a Gaussian posterior."""
