"""Transcribes up to 30 seconds of English speech with Whisper: python transcribe.py speech.wav"""

import sys

import librosa
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import tensorkiln

NAME = "openai/whisper-tiny"
START = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

processor = WhisperProcessor.from_pretrained(NAME)
engine = tensorkiln.build(WhisperForConditionalGeneration.from_pretrained(NAME))

samples, rate = librosa.load(sys.argv[1], sr=16000)
if len(samples) > processor.feature_extractor.n_samples:
    sys.exit("Whisper takes 30 seconds at a time: cut the recording into parts.")
features = processor(samples, sampling_rate=rate, return_tensors="np")["input_features"]
prompt, end = processor.tokenizer.convert_tokens_to_ids(START), processor.tokenizer.eos_token_id
tokens = list(engine.generate(prompt, max_new_tokens=440, stop=[end], inputs={"input_features": features}))
print(processor.decode(tokens))
