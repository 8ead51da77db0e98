"""From audio to text: recognition, long recordings, alignment, output formats and scoring."""
