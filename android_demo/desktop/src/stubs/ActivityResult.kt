package androidx.activity.result

import androidx.activity.result.contract.ActivityResultContracts.PickVisualMedia

interface ActivityResultLauncher<I> {
    fun launch(input: I)
}

class PickVisualMediaRequest(mediaType: PickVisualMedia.ImageOnly)
