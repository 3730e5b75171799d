"""What a fit returns: labelled estimates, tables, predictions and comparisons."""
