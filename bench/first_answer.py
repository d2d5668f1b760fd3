"""SmolLM2-135M in a new process, from its command to its first answer, or until it is ready.

Run as a script, it is that process. It imports nothing that its contender would not.
"""

import sys

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16


def answer(contender: str) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if contender == "xla":
        import dynamo_xla

        dynamo_xla.compile_generation(model)
    elif contender == "inductor":  # transformers' own route: a static cache, and decoding compiled
        config = model.generation_config
        config.cache_implementation = "static"
        config.compile_config = transformers.CompileConfig(mode="default")
        config.compile_config._compile_all_devices = True
    prompt = tokenizer("The history of the compiler begins with", return_tensors="pt")
    print(model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False).tolist(), flush=True)
    if contender == "xla":
        print(dynamo_xla.metrics.snapshot().waits())


if __name__ == "__main__":
    answer(sys.argv[1])
