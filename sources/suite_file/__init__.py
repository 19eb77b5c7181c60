"""npuflow.yaml as a source of cases."""
