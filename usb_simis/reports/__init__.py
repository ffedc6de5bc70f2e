"""The outputs of a finished run that people read: the report, the cluster gallery and the CSV files."""
