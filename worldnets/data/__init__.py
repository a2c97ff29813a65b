"""Other programs' recordings, as aligned time steps. `wn.replay.EpisodeFolder` is the way in.

`sources` finds recordings, each of which a reader in `formats` opens as named arrays. `writers`
tells whose they are, `layout` what each array holds and `episodes` where episodes lie. `dataset`
does all that for a whole source, and `steps` then reads the episodes a block at a time.
"""
