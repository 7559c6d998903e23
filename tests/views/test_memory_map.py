import numpy as np
import pytest

import workbench as wb
from workbench.views.memory_map import GAP, PADDING, occupants


@pytest.mark.parametrize("pack", [1, 4, 16])
def test_the_map_agrees_with_the_memory(pack):
    x = np.arange(1, 46, dtype=np.int8).reshape(5, 3, 3)
    mat = wb.Mat.from_array(x, pack, pad_channels=True)
    cells = occupants(mat.layout, mat.data.size)
    np.testing.assert_array_equal(np.where(cells < 0, 0, cells + 1), mat.data)
    assert (cells == PADDING).sum() == -5 % pack * 9
    assert (cells == GAP).sum() == mat.c * (mat.cstep - 9) * pack


def test_heatmap_labels_each_element():
    figure = wb.heatmap([wb.Mat((2, 1, 2)), wb.Mat((64, 64, 64))])
    assert [text.get_text() for text in figure.axes[0].texts] == [
        "0,0,0",
        "0,0,1",
        "1,0,0",
        "1,0,1",
    ]
    assert "the first 2,048 of 1,048,576 bytes" in figure.axes[1].get_title("left")
    with pytest.raises(wb.WorkbenchError, match="Mats"):
        wb.heatmap([1, 2])
