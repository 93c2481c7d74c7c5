"""Tokenizers that are not byte-level BPE. They take the arguments of `byte_tokenizer`."""

import tokenizers
import transformers


class PythonTokenizer(transformers.PreTrainedTokenizer):
    """As a checkpoint's own code may be."""

    def __init__(self, template, special, added):
        self.vocab = {chr(code): code for code in range(255)} | {"♥": 255}
        super().__init__(chat_template=template, eos_token="<|eos|>")
        self.add_tokens([each for each in special if len(each) > 1], special_tokens=True)
        self.add_tokens(added)

    vocab_size = 256

    def get_vocab(self):
        return self.vocab | self.added_tokens_encoder

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return self.vocab[token]

    def _convert_id_to_token(self, index):
        return list(self.vocab)[index]

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens)


def sentencepiece(template, special, added):
    """A space starts the text, unknown characters fall back on bytes, and wide brackets are normalised."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127)), "▁a"]
    model = tokenizers.models.BPE({name: n for n, name in enumerate(names)}, [("▁", "a")], byte_fallback=True)
    backend, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.normalizer = tokenizers.normalizers.NFKC()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(special)
    backend.add_tokens([each for each in added if each.strip()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, eos_token="<|eos|>"
    )
