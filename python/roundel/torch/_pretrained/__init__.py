"""All that needs transformers. It is imported only once one of its models is at hand."""
