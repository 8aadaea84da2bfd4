import pytest

import tensorkiln


def test_programs_alone_lack_only_their_parameters(corpus):
    folders = [folder for folder in corpus.glob("paddle_*/*_infer") if not (folder / "inference.pdiparams").exists()]
    assert len(folders) == 5
    for folder in folders:
        with pytest.raises(ValueError, match="of its parameters, such as"):
            tensorkiln.build(folder)
