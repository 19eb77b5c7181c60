"""An asc-devkit checkout as a source of cases."""
