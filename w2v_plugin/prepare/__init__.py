"""Turns a corpus as people have it into fairseq's manifests, labels and dictionary.

`pipeline` runs the steps in order: `layouts` finds the clips (through `table`, `kaldi` and
`folders`), `text` cleans the transcripts, `recordings` reads the audio, `splits` holds clips out,
`output` writes the files and `report` describes them.
"""
