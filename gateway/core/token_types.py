"""How a document is spelt for a BERT reranker whose vocabulary has a second copy for the document's type."""

DOCUMENT_END = "ꙮ"  # a letter that WordPiece neither folds nor splits off, and that texts do not use


def document_word(token: int) -> str:
    return f"{DOCUMENT_END}{token}"
