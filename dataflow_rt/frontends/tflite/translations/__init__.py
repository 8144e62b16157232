"""One function for each operator of the file, which says it in ours."""
