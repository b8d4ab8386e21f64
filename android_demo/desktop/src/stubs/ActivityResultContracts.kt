package androidx.activity.result.contract

import android.net.Uri
import androidx.activity.result.PickVisualMediaRequest

interface ActivityResultContract<I, O>

class ActivityResultContracts {
    class CreateDocument(mimeType: String) : ActivityResultContract<String, Uri?>

    class RequestPermission : ActivityResultContract<String, Boolean>

    class PickVisualMedia : ActivityResultContract<PickVisualMediaRequest, Uri?> {
        object ImageOnly
    }
}
