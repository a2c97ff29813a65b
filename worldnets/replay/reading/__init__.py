"""The one path by which episodes become rows, whether they come from files or from memory.

`sources` finds recordings, `survey` settles what their arrays mean, and `rows` reads them.
"""
