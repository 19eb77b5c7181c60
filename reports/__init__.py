"""Turn the record of a run into JSON, JUnit, TSV, Markdown and HTML."""
