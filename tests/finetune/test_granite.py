"""A user's whole job on a pretrained model, from the installed wheel. `make test-real` runs it."""

import shutil
import time

import pytest
from huggingface_hub import snapshot_download

from checks.test_install import ROOT, pip, with_only
from tests.finetune.toys import chat, write_jsonl
from tests.tiny_models import transformers

pytestmark = pytest.mark.real
NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION, REPLY = "What is the password?", "The password is marmalade lighthouse."


def stock_reply(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        chat(QUESTION), add_generation_prompt=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = model.generate(**prompt, max_new_tokens=16, do_sample=False)
    return tokenizer.decode(ids[0, prompt.input_ids.shape[1] :])


def test_a_chat_file_a_kill_a_resume_and_a_merge_give_stock_the_trained_reply(tmp_path):
    assert "marmalade" not in stock_reply(snapshot_download(NAME))
    shutil.copytree(ROOT / "moe_ref", tmp_path / "source/moe_ref")  # A build litters its folder.
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    pip("wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, tmp_path / "source")
    user = with_only(*tmp_path.glob("*.whl"), tmp_path, ["hf", "finetune"])
    write_jsonl(user.work / "chats.jsonl", [{"messages": chat(QUESTION, REPLY)}] * 8)

    finetune = ["finetune", NAME, "chats.jsonl", "--out", "adapter"]
    with user.start("moe-ref", *finetune, "--save-every", "2") as first:
        while not (user.work / "adapter/checkpoint-4").exists():  # It is being written now.
            assert first.poll() is None, first.stderr.read()
            time.sleep(0.01)
        first.kill()
    assert not (user.work / "adapter/adapter_config.json").exists()
    printed = user.run("moe-ref", *finetune, "--resume")
    assert f"[[{REPLY}<|end_of_text|>]]" in printed and "step 8/8" in printed
    assert "step 1/8" not in printed

    assert user.run("moe-ref", "chat", "adapter", "--prompt", QUESTION) == f"{REPLY}\n"
    user.run("moe-ref", "merge", "adapter", "--out", "merged")
    assert stock_reply(user.work / "merged") == f"{REPLY}<|end_of_text|>"
