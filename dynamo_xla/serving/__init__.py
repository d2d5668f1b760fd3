"""An inference server: the Open Inference Protocol, OpenAI's embeddings, and a batcher."""
