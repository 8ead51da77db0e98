"""From audio to text: recognition, language-model search, output formats and scoring."""
