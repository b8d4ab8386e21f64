package tumamba.demo

import android.app.Application
import android.graphics.Bitmap
import android.graphics.ColorSpace
import android.graphics.ImageDecoder
import android.net.Uri
import android.widget.Toast
import androidx.lifecycle.AndroidViewModel
import androidx.lifecycle.SavedStateHandle
import androidx.lifecycle.viewModelScope
import java.io.IOException
import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.Job
import kotlinx.coroutines.flow.MutableStateFlow
import kotlinx.coroutines.launch
import kotlinx.coroutines.withContext
import tumamba.core.Prediction
import tumamba.core.Segmentation
import tumamba.core.TumambaException
import tumamba.segmenter.ImagePredictor
import tumamba.segmenter.cutOut

/** A 50 MP photo would take 200 MB, twice the limit of a Canvas. */
private const val MAX_PHOTO_SIDE = 4096

sealed interface Screen {
    data class Live(val usesFrontCamera: Boolean) : Screen

    class Photo(val bitmap: Bitmap, val prediction: Prediction, val status: String) : Screen {
        val hasCutOut = prediction is Segmentation && prediction.hasForeground
    }

    class Message(val text: String) : Screen
}

/** Retains the model and the photo across configuration changes. */
class MainViewModel(private val app: Application, private val savedState: SavedStateHandle) : AndroidViewModel(app) {
    val predictor = ImagePredictor(app)
    private var usesFrontCamera = true
    val screen = MutableStateFlow<Screen>(Screen.Live(usesFrontCamera))
    private var photoJob: Job? = null

    init {
        // Android may kill the process while the file picker is open.
        savedState.get<Uri>("photo")?.let(::showPhoto)
    }

    /** Returns to the live view, or switches the camera if it is showing. */
    fun showCamera() {
        photoJob?.cancel()
        savedState.remove<Uri>("photo")
        if (screen.value is Screen.Live) usesFrontCamera = !usesFrontCamera
        screen.value = Screen.Live(usesFrontCamera)
    }

    fun showPhoto(uri: Uri) {
        photoJob?.cancel()
        savedState["photo"] = uri
        screen.value = Screen.Message(app.getString(R.string.loading))
        photoJob = viewModelScope.launch { screen.value = withContext(Dispatchers.IO) { predictPhoto(uri) } }
    }

    fun saveCutOut(destination: Uri) {
        viewModelScope.launch {
            photoJob?.join()
            val photo = screen.value as? Screen.Photo
            val isWritten = photo != null && withContext(Dispatchers.IO) { writeCutOut(photo, destination) }
            Toast.makeText(app, if (isWritten) R.string.saved else R.string.not_saved, Toast.LENGTH_LONG).show()
        }
    }

    override fun onCleared() = predictor.close()

    private fun predictPhoto(uri: Uri): Screen =
        try {
            val bitmap = decodeUpright(uri)
            val (prediction, latencyMs) = predictor.measurePrediction { predict(bitmap) }
            Screen.Photo(bitmap, prediction, app.formatStatus(prediction, latencyMs, predictor))
        } catch (error: TumambaException) {
            Screen.Message(app.getString(R.string.error, error.message))
        } catch (error: IOException) {
            Screen.Message(app.getString(R.string.unreadable_photo))
        } catch (error: SecurityException) {
            Screen.Message(app.getString(R.string.unreadable_photo))
        }

    /** ImageDecoder applies EXIF and reads HEIC. */
    private fun decodeUpright(uri: Uri): Bitmap =
        ImageDecoder.decodeBitmap(ImageDecoder.createSource(app.contentResolver, uri)) { decoder, info, _ ->
            decoder.setAllocator(ImageDecoder.ALLOCATOR_SOFTWARE)
            decoder.setTargetColorSpace(ColorSpace.get(ColorSpace.Named.SRGB))
            decoder.setTargetSampleSize((maxOf(info.size.width, info.size.height) - 1) / MAX_PHOTO_SIDE + 1)
        }

    private fun writeCutOut(photo: Screen.Photo, destination: Uri): Boolean {
        val cutOut = (photo.prediction as? Segmentation)?.cutOut(photo.bitmap) ?: return false
        val result = runCatching {
            app.contentResolver.openOutputStream(destination)?.use {
                cutOut.compress(Bitmap.CompressFormat.PNG, 100, it)
            }
        }
        return result.getOrNull() == true
    }
}
