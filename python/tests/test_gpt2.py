"""A real model, between two processes."""

import pytest
import torch

import tensorlane as tl

MODEL = "openai-community/gpt2"

TRAINER = f"""
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained("{MODEL}")
with tl.Worker("trainer") as worker:
    worker.publish("weights", dict(model.named_parameters()), step=1)
    print(worker.address)
    sys.stdin.read()
"""


@pytest.mark.usefixtures("only_loopback")
@pytest.mark.long
def test_fetched_weights_give_identical_logits(python):
    # Here, so that a run which skips this test does not wait for the import.
    import transformers

    trainer = python(TRAINER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer("One, two, three, four,", return_tensors="pt")
    reference = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    # In memory of its own, as the copy is: results depend on how weights are aligned.
    for parameter in reference.parameters():
        parameter.data = parameter.data.clone()
    expected = reference(**prompt).logits
    assert tokenizer.decode(expected[0, -1].argmax()) == " five"

    address, copy = trainer.line(), transformers.AutoModelForCausalLM.from_config(reference.config)
    parameters = dict(copy.eval().named_parameters())
    for transport in "shm", "tcp":
        for parameter in parameters.values():
            parameter.data.zero_()
        assert not torch.equal(copy(**prompt).logits, expected)
        with tl.Worker(f"reader-{transport}", transports=[transport]) as reader:
            reader.add_peer("trainer", address)
            reader.fetch("trainer", "weights", step=tl.LATEST, out=parameters)
            assert [(it.transport, it.received_bytes) for it in reader.stats()] == [
                (transport, 497_759_232)
            ]
        assert torch.equal(copy(**prompt).logits, expected)
    trainer.finish(quiet=False)
