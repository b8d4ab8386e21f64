package androidx.camera.lifecycle

import android.content.Context
import androidx.camera.core.CameraSelector

interface ProcessCameraProvider {
    fun hasCamera(cameraSelector: CameraSelector): Boolean

    companion object
}

external suspend fun ProcessCameraProvider.Companion.awaitInstance(context: Context): ProcessCameraProvider
