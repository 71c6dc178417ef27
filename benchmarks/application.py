"""A LangChain application that embeds, reranks and chats through one port:

    samebits serve chat=HuggingFaceTB/SmolLM2-1.7B-Instruct \\
        embed=sentence-transformers/all-MiniLM-L6-v2 rerank=cross-encoder/ms-marco-MiniLM-L6-v2

It needs langchain-openai and langchain-cohere, and not samebits.
"""

import argparse
import os
import sys

os.environ["LANGSMITH_TRACING"] = "false"

from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

KEY, QUESTION, ANSWER = "made-up", "At what time does the night ferry leave?", "23:40"
NOTES = [
    "The morning ferry leaves the harbour at 06:15.",
    "The night ferry leaves the harbour at 23:40.",
    "Tickets for the ferry are sold at the kiosk.",
    "The night bus stops outside the library.",
    "The bakery is closed on Mondays.",
    "Dogs must be kept on a lead in the park.",
]


def main(url):
    served = {"base_url": f"{url}/v1", "api_key": KEY}
    # Otherwise LangChain sends the token ids of OpenAI's own tokenizer.
    embedder = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **served)
    reranker = CohereRerank(model="rerank", top_n=1, base_url=url, cohere_api_key=KEY)
    found = InMemoryVectorStore.from_texts(NOTES, embedder).similarity_search(QUESTION, k=4)
    [best] = reranker.compress_documents(found, QUESTION)
    prompt = f"{best.page_content}\n\n{QUESTION}"
    answer = ChatOpenAI(model="chat", temperature=0, **served).invoke(prompt).content
    print(f"found: {[x.page_content for x in found]}\nbest: {best.page_content}\nanswer: {answer}")
    sys.exit(ANSWER not in answer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    main(parser.parse_args().url)
