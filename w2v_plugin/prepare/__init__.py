"""Turns corpora as people have them into fairseq's manifests, labels and dictionary.

`pipeline` runs the steps in order: `layouts` finds the clips, `text` cleans the transcripts,
`recordings` measures the audio, `filters` leaves clips out, `splits` and `merging` divide the
rest, `cutting` and `shards` write audio, `output` writes the files and `report` describes them.
"""
