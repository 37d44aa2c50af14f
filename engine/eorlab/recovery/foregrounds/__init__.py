"""Model the foregrounds and the removed modes as covariances along the line of sight."""
