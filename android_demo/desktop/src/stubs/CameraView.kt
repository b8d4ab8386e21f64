package androidx.camera.view

import android.content.Context
import android.graphics.Matrix
import android.widget.FrameLayout
import androidx.camera.core.CameraSelector
import androidx.camera.core.ImageProxy
import androidx.lifecycle.LifecycleOwner
import java.util.concurrent.Executor

abstract class CameraController {
    lateinit var cameraSelector: CameraSelector
    var imageAnalysisOutputImageFormat = 0

    external fun setEnabledUseCases(enabledUseCases: Int)

    external fun setImageAnalysisAnalyzer(executor: Executor, analyzer: (ImageProxy) -> Unit)

    companion object {
        const val IMAGE_ANALYSIS = 2
    }
}

class LifecycleCameraController(context: Context) : CameraController() {
    external fun bindToLifecycle(lifecycleOwner: LifecycleOwner)

    external fun unbind()
}

abstract class PreviewView(context: Context) : FrameLayout(context) {
    abstract var scaleType: ScaleType
    abstract var controller: CameraController?
    abstract val sensorToViewTransform: Matrix?

    enum class ScaleType {
        FIT_CENTER
    }
}
