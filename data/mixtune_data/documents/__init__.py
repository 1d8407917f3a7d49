"""The text of PDF, Word, PowerPoint, HTML and EPUB files, as Markdown."""
