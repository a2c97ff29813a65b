"""One reader for each way to store arrays. Each imports its libraries only when it is used."""
